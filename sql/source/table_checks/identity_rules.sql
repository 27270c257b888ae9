-- After with_partitions.sql: each table as the JSON of a `Part`. Unless $2 is empty, they count as being in
-- that publication, which need not exist. What 14 lacks is read through to_jsonb and pg_depend.
, publications AS (
    SELECT oid, pubname::text, puballtables OR pubname = $2 AS takes_all, pubviaroot,
           to_jsonb(p) ->> 'pubgencols' IS NOT DISTINCT FROM 's' AS sends_generated
    FROM pg_publication p WHERE pubupdate OR pubdelete
    UNION ALL
    SELECT 0, $2, true, true, false WHERE $2 <> '' AND NOT EXISTS (SELECT FROM pg_publication WHERE pubname = $2))
SELECT jsonb_build_object(
    'name', name, 'has_rows', relkind = 'r', 'logged', relpersistence = 'p', 'is_full', is_full,
    'identity', ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = part.oid AND attnum = ANY (identity)),
    'keys', ARRAY(
        SELECT jsonb_build_object(
            'clause', CASE WHEN i.indisprimary THEN 'DEFAULT' ELSE format('USING INDEX %I', c.relname) END,
            'columns', array_agg(a.attname))
        FROM pg_index i
        JOIN pg_class c ON c.oid = i.indexrelid
        JOIN pg_attribute a ON a.attrelid = i.indrelid AND a.attnum = ANY ((i.indkey::int2[])[0:i.indnkeyatts - 1])
        WHERE i.indrelid = part.oid AND i.indisunique AND i.indimmediate AND i.indisvalid
          AND i.indpred IS NULL AND i.indexprs IS NULL
        GROUP BY i.indisprimary, c.relname
        HAVING bool_and(a.attnotnull AND a.attgenerated = '')
        ORDER BY NOT i.indisprimary, c.relname),
    'rules', ARRAY(
        SELECT jsonb_build_object(
            'publication', p.pubname,
            'list', listed.columns,
            'filter_reads', coalesce(listed.filter_reads, '{}'),
            -- Before 18, an identity simply goes without its generated columns.
            'unsent_generated', ARRAY(
                SELECT attname FROM pg_attribute
                WHERE attrelid = part.oid AND attgenerated <> '' AND NOT attisdropped
                  AND current_setting('server_version_num')::int >= 180000
                  AND NOT (attgenerated = 's' AND coalesce(attname = ANY (listed.columns), p.sends_generated))))
        FROM publications p
        -- The list and filter that hold are the part's own, or those of its topmost listed ancestor.
        LEFT JOIN LATERAL (
            SELECT (SELECT array_agg(attname ORDER BY attnum) FROM pg_attribute
                    WHERE attrelid = r.prrelid AND attnum = ANY (newer.prattrs)) AS columns,
                   ARRAY(SELECT attname FROM pg_attribute
                         WHERE attrelid = r.prrelid AND newer.prqual LIKE '%:varattno ' || attnum || ' %') AS filter_reads
            FROM unnest(lineage.oids) WITH ORDINALITY above (oid, level)
            JOIN pg_publication_rel r ON (r.prrelid, r.prpubid) = (above.oid, p.oid)
            CROSS JOIN jsonb_to_record(to_jsonb(r)) newer (prattrs int2[], prqual text)
            WHERE above.level = 1 OR p.pubviaroot
            ORDER BY above.level DESC LIMIT 1) listed ON true
        WHERE p.takes_all OR EXISTS (
            SELECT FROM pg_class above
            JOIN pg_depend member ON (member.refclassid, member.refobjid) IN
                (('pg_class'::regclass, above.oid), ('pg_namespace'::regclass, above.relnamespace))
            JOIN pg_depend tie ON (tie.classid, tie.objid) = (member.classid, member.objid)
            WHERE above.oid = ANY (lineage.oids) AND (tie.refclassid, tie.refobjid) = ('pg_publication'::regclass, p.oid))
        ORDER BY p.pubname)
)::text
FROM (SELECT DISTINCT oid, name, relkind, relpersistence, is_full, identity FROM checked WHERE relkind <> 'f') part
CROSS JOIN LATERAL (
    SELECT part.oid || ARRAY(SELECT relid::oid FROM pg_partition_ancestors(part.oid) WHERE relid <> part.oid)) lineage (oids)
ORDER BY name
