-- How some tables are stored, on either server: one JSON object, with a `Layout` for each table's OID.
-- Each table is given with the columns of its key.
WITH RECURSIVE wanted AS (SELECT * FROM jsonb_to_recordset({tables}) AS given (oid oid, key text[])),
family (root, oid) AS (
    SELECT oid, oid FROM wanted
  UNION ALL
    SELECT root, inhrelid FROM family JOIN pg_inherits ON inhparent = family.oid
    JOIN pg_class child ON child.oid = inhrelid AND child.relispartition),
stored AS (
    SELECT root,
           coalesce(array_agg(oid::int8) FILTER (WHERE relkind = 'r'), '{{}}') AS leaves,
           coalesce(array_agg(blocks) FILTER (WHERE relkind = 'r'), '{{}}') AS blocks,
           coalesce(string_agg(nullif(relfilenode, 0)::text, ' ' ORDER BY oid), '') AS files,
           sum(heap + coalesce(pg_relation_size(nullif(reltoastrelid, 0)), 0)) AS bytes,
           -- The statistics may be old, or missing.
           coalesce(sum(greatest(reltuples / nullif(relpages, 0) * blocks, pg_stat_get_live_tuples(oid), blocks))
                        FILTER (WHERE relkind = 'r'), 0)::int8 AS rows,
           bool_and(relkind <> 'r' OR relam = (SELECT oid FROM pg_am WHERE amname = 'heap')) AS is_heap
    FROM family JOIN pg_class USING (oid)
    CROSS JOIN LATERAL (SELECT coalesce(pg_relation_size(oid), 0) OFFSET 0) measured (heap)
    CROSS JOIN LATERAL (SELECT heap / current_setting('block_size')::int) counted (blocks)
    GROUP BY root)
SELECT jsonb_object_agg(root, to_jsonb(stored) || jsonb_build_object(
    -- A grant on some columns does not cover these two.
    'has_addresses', coalesce(is_heap AND has_column_privilege(root, 'ctid', 'SELECT')
                                      AND has_column_privilege(root, 'tableoid', 'SELECT'), false),
    'key_types', (
        SELECT array_agg(class.opcintype::int8 ORDER BY place)
        FROM pg_index
        CROSS JOIN unnest(indkey::int2[], indclass::oid[], indcollation::oid[], indoption::int2[])
            WITH ORDINALITY k (attnum, class, coll, option, place)
        JOIN pg_attribute a ON (a.attrelid, a.attnum) = (indrelid, k.attnum)
        JOIN pg_opclass class ON class.oid = k.class
        JOIN pg_am am ON am.oid = class.opcmethod
        WHERE indrelid = root AND indisvalid AND indpred IS NULL AND amname = 'btree'
          AND a.attname = key[place] AND a.attcollation = coll AND option = 0 AND class.opcdefault
          AND class.opcintype = ANY (
              '{{bool,bpchar,bytea,date,int2,int4,int8,numeric,text,time,timestamp,timestamptz,uuid}}'::regtype[])
        GROUP BY indexrelid HAVING count(*) = cardinality(key) LIMIT 1)))::text
FROM stored JOIN wanted ON wanted.oid = root
