-- Each of the tables $1 whose updates can reach publication $2 without a large value, with the
-- columns that can hold such a value, and whether the table stores any now.
WITH RECURSIVE tree (root, oid) AS (
    SELECT oid, oid FROM pg_class WHERE oid = ANY ($1::oid[])
    UNION ALL
    SELECT root, inhrelid
    FROM tree JOIN pg_class parent USING (oid) JOIN pg_inherits ON inhparent = tree.oid
    WHERE parent.relkind = 'p')
SELECT json_build_array(
       root::int8,
       ARRAY(SELECT attname::text FROM pg_attribute
             WHERE attrelid = root AND attnum > 0 AND NOT attisdropped AND attstorage <> 'p'
               -- In practice, values of these types are never long enough to be moved out of line.
               AND atttypid NOT IN ('numeric'::regtype, 'inet'::regtype, 'cidr'::regtype)),
       coalesce(bool_or(pg_relation_size(leaf.reltoastrelid) > 0), false))::text
FROM tree JOIN pg_class leaf USING (oid)
WHERE leaf.reltoastrelid <> 0 AND leaf.relreplident <> 'f'
  AND (SELECT pubupdate FROM pg_publication WHERE pubname = $2)
GROUP BY root
