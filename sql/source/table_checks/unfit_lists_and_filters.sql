-- After with_partitions.sql: the tables on which UPDATE and DELETE fail because of their column list or row
-- filter in publication $2. Both exist from 15 on, hence the detour through to_jsonb.
SELECT DISTINCT name, is_full, list_fails
FROM checked
JOIN pg_publication_rel listed ON listed.prrelid = checked.root
JOIN pg_publication p ON p.oid = listed.prpubid AND p.pubname = $2
CROSS JOIN jsonb_to_record(to_jsonb(listed)) newer (prattrs int2[], prqual text)
-- A partition numbers its columns in its own way, and these lists use the root's numbers.
CROSS JOIN LATERAL (SELECT ARRAY(
    SELECT above.attnum FROM pg_attribute own
    JOIN pg_attribute above ON above.attrelid = checked.root AND above.attname = own.attname
    WHERE own.attrelid = checked.oid AND own.attnum = ANY (identity))) k (key)
CROSS JOIN LATERAL (SELECT
    newer.prattrs IS NOT NULL AND (is_full OR NOT key <@ newer.prattrs) AS list_fails,
    NOT is_full AND NOT key @> ARRAY(
        SELECT found[1]::int2 FROM regexp_matches(newer.prqual, ':varattno (\d+)', 'g') found
    ) AS filter_fails) verdict
WHERE relkind = 'r' AND relpersistence = 'p' AND (list_fails OR filter_fails)
ORDER BY 1
