-- Table $1 or those of its partitions whose updates or deletes reach publication $3 with neither the
-- whole old row nor all of the key $2, which may be empty.
SELECT c.oid::regclass::text
FROM (SELECT $1::oid UNION SELECT relid FROM pg_partition_tree($1::oid)) family (oid)
JOIN pg_class c ON c.oid = family.oid AND c.relkind = 'r'
JOIN pg_index i ON i.indrelid = c.oid
 AND CASE c.relreplident WHEN 'd' THEN i.indisprimary AND i.indimmediate WHEN 'i' THEN i.indisreplident END
JOIN pg_publication p ON p.pubname = $3 AND (p.pubupdate OR p.pubdelete)
WHERE cardinality($2::text[]) = 0 OR NOT $2::text[] <@ ARRAY(
    SELECT attname::text FROM pg_attribute
    WHERE attrelid = c.oid AND attnum = ANY ((i.indkey::int2[])[:i.indnkeyatts - 1]))
ORDER BY 1
