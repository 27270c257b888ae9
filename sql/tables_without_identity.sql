-- Of the tables named in $1 and their partitions, those on which UPDATE and DELETE fail once they
-- are published. A deferrable key is no replica identity.
WITH named (oid) AS (SELECT name::regclass::oid FROM unnest($1::text[]) name)
SELECT c.oid::regclass::text
FROM (SELECT oid FROM named UNION SELECT relid FROM named, pg_partition_tree(oid)) family
JOIN pg_class c USING (oid)
WHERE c.relkind = 'r' AND c.relreplident <> 'f' AND NOT EXISTS (
    SELECT FROM pg_index i
    WHERE i.indrelid = c.oid AND i.indisvalid AND i.indimmediate
      AND CASE c.relreplident WHEN 'd' THEN i.indisprimary WHEN 'i' THEN i.indisreplident END)
ORDER BY 1
