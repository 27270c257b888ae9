-- Which of the columns named $2, of the tables with the oids $1, exist: each once, as a JSON pair of its index
-- in those arrays and the name that its table has now.
SELECT json_build_array(max(asked.place) - 1, json_build_object('schema', n.nspname, 'table', c.relname))::text
FROM unnest($1::oid[], $2::text[]) WITH ORDINALITY AS asked (oid, name, place)
JOIN pg_class c USING (oid)
JOIN pg_namespace n ON n.oid = c.relnamespace
JOIN pg_attribute a ON a.attrelid = c.oid AND a.attname = asked.name::name AND NOT a.attisdropped
GROUP BY n.nspname, c.relname, a.attname
ORDER BY max(asked.place)
