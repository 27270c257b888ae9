-- Of the tables named in $1 and their partitions, those whose replica identity takes in a generated
-- column. From 18 on, UPDATE and DELETE fail on them unless that column is published.
WITH named (oid) AS (SELECT name::regclass::oid FROM unnest($1::text[]) name)
SELECT DISTINCT c.oid::regclass::text
FROM (SELECT oid FROM named UNION SELECT relid FROM named, pg_partition_tree(oid)) family
JOIN pg_class c USING (oid)
JOIN pg_attribute a ON a.attrelid = c.oid AND a.attgenerated <> '' AND NOT a.attisdropped
WHERE current_setting('server_version_num')::int >= 180000
  AND NOT (a.attgenerated = 's' AND EXISTS (
      SELECT FROM pg_publication p WHERE pubname = $2 AND to_jsonb(p) ->> 'pubgencols' = 's'))
  AND (c.relreplident = 'f' OR EXISTS (
      SELECT FROM pg_index i
      WHERE i.indrelid = c.oid AND a.attnum = ANY (i.indkey)
        AND CASE c.relreplident WHEN 'd' THEN i.indisprimary WHEN 'i' THEN i.indisreplident END))
ORDER BY 1
