-- The start of a query: the tables named in $1 and all their partitions, each with the table that
-- it was named by and the index that is its replica identity. It takes no lock and needs no grant.
WITH RECURSIVE tree (oid, root) AS (
    SELECT c.oid, c.oid
    FROM unnest($1::text[]) name
    CROSS JOIN parse_ident(name) parts
    JOIN pg_namespace n ON n.nspname = parts[1]::name
    JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = parts[2]::name
    UNION
    SELECT i.inhrelid, tree.root
    FROM tree
    JOIN pg_class parent ON parent.oid = tree.oid AND parent.relkind = 'p'
    JOIN pg_inherits i ON i.inhparent = tree.oid
), checked AS (
    SELECT c.oid, c.oid::regclass::text AS name, tree.root, c.relkind, c.relpersistence,
           c.relreplident = 'f' AS is_full,
           -- A deferrable key is no replica identity.
           (SELECT (i.indkey::int2[])[0:i.indnkeyatts - 1] FROM pg_index i
            WHERE i.indrelid = c.oid AND i.indisvalid AND i.indimmediate
              AND CASE c.relreplident WHEN 'd' THEN i.indisprimary WHEN 'i' THEN i.indisreplident END
           ) AS identity
    FROM tree JOIN pg_class c USING (oid)
)
