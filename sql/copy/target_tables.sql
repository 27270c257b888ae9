-- The copy's tables with the schemas $1 and names $2, each as the JSON of a `TargetTable`.
SELECT jsonb_build_object(
    'oid', c.oid::int8,
    'schema', n.nspname,
    'table', c.relname,
    'partitioned', c.relkind = 'p',
    'inherits', c.relispartition OR c.relkind = 'r' AND (
        EXISTS (SELECT FROM pg_inherits WHERE inhrelid = c.oid)
        OR EXISTS (SELECT FROM pg_inherits WHERE inhparent = c.oid)),
    'foreign_partition', (SELECT format('ALTER TABLE %s DETACH PARTITION %s;', inhparent::regclass, inhrelid::regclass)
                          FROM pg_class JOIN pg_inherits ON inhrelid = oid
                          WHERE oid = ANY (family.oids) AND relkind = 'f' LIMIT 1),
    'size', (SELECT sum(greatest(relpages, 0)::int8) FROM pg_class WHERE oid = ANY (family.oids)) * 8192,
    'columns', ARRAY(
        SELECT jsonb_build_object(
            'name', a.attname,
            'type_name', format_type(a.atttypid, a.atttypmod),
            'bare_type', format_type(a.atttypid, -1),
            'base_type', CASE WHEN kind.typtype = 'd' THEN (
                WITH RECURSIVE chain (oid, below) AS (
                    SELECT kind.oid, kind.typbasetype
                    UNION ALL
                    SELECT t.oid, t.typbasetype FROM chain JOIN pg_type t ON t.oid = chain.below)
                SELECT format_type(oid, -1) FROM chain WHERE below = 0) END,
            'collation', CASE WHEN a.attcollation <> kind.typcollation
                              THEN a.attcollation::regcollation::text END,
            'has_default', a.atthasdef,
            -- Whether dropping it would take more along than its own default and NOT NULL.
            'has_dependents', EXISTS (
                SELECT FROM pg_attribute same
                WHERE same.attrelid = ANY (family.oids) AND same.attname = a.attname
                  AND (same.attacl IS NOT NULL OR EXISTS (
                    SELECT FROM pg_depend d
                    WHERE (d.refclassid, d.refobjid, d.refobjsubid)
                        = ('pg_class'::regclass, same.attrelid, same.attnum)
                      AND NOT (d.classid = 'pg_attrdef'::regclass AND d.deptype <> 'n')
                      AND NOT (d.classid = 'pg_constraint'::regclass AND EXISTS (
                          SELECT FROM pg_constraint WHERE oid = d.objid AND contype = 'n'))))),
            'not_null', a.attnotnull AND a.attidentity = '',
            'generated', a.attgenerated <> '',
            'always_identity', a.attidentity = 'a',
            -- The equality that an index on this column can serve. It may live in an extension's schema.
            'equals', (
                SELECT format('OPERATOR(%s.%s)', o.oprnamespace::regnamespace, o.oprname)
                FROM pg_index i
                CROSS JOIN unnest(i.indkey::int2[], i.indclass::oid[]) k (attnum, class)
                JOIN pg_opclass class ON class.oid = k.class
                JOIN pg_am am ON am.oid = class.opcmethod AND am.amname = 'btree'
                JOIN pg_amop member ON member.amopfamily = class.opcfamily AND member.amopstrategy = 3
                 AND member.amoplefttype = class.opcintype AND member.amoprighttype = class.opcintype
                JOIN pg_operator o ON o.oid = member.amopopr
                JOIN pg_attribute same ON (same.attrelid, same.attnum) = (i.indrelid, k.attnum)
                -- The partitions may have an index that their parent lacks. The last stands for all.
                WHERE i.indrelid IN (c.oid, family.oids[cardinality(family.oids)])
                  AND same.attname = a.attname
                ORDER BY i.indisunique DESC LIMIT 1))
        FROM pg_attribute a
        JOIN pg_type kind ON kind.oid = a.atttypid
        WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
        ORDER BY a.attnum),
    -- Every index that can refuse a row, those that only a partition has included.
    'keys', ARRAY(
        SELECT jsonb_build_object(
            'constraint', (SELECT conname FROM pg_constraint
                           WHERE conindid = i.indexrelid AND conrelid = c.oid AND contype IN ('p', 'u')),
            'identifies', i.indrelid = c.oid AND i.indisunique AND i.indisvalid AND i.indimmediate
                          AND i.indpred IS NULL AND i.indexprs IS NULL,
            'columns', ARRAY(
                SELECT a.attname
                FROM unnest(i.indkey::int2[]) WITH ORDINALITY k (attnum, place)
                JOIN pg_attribute a ON a.attrelid = i.indrelid AND a.attnum = k.attnum
                WHERE k.place <= i.indnkeyatts ORDER BY k.place))
        FROM pg_index i
        WHERE i.indrelid = ANY (family.oids) AND (i.indisunique OR i.indisexclusion)
          AND (i.indrelid = c.oid OR NOT EXISTS (SELECT FROM pg_inherits WHERE inhrelid = i.indexrelid))
        ORDER BY i.indexrelid),
    'referrers', ARRAY(
        -- By way of pg_depend, since confrelid has no index.
        SELECT coalesce(pg_partition_root(conrelid)::oid, conrelid)::int8
        FROM pg_constraint
        WHERE contype = 'f' AND confrelid = ANY (family.oids) AND oid = ANY (ARRAY(
            SELECT objid FROM pg_depend
            WHERE refclassid = 'pg_class'::regclass AND refobjid = ANY (family.oids)))),
    -- Whether a check or a trigger can be waiting for the commit, in this session.
    'defers', EXISTS (
        SELECT FROM pg_trigger
        WHERE tgrelid = ANY (family.oids) AND tgdeferrable AND tgenabled IN (
            'A', CASE current_setting('session_replication_role') WHEN 'replica' THEN 'R' ELSE 'O' END::"char")),
    'fires_usually', coalesce(actions.usually, false),
    'fires_on_replicas', coalesce(actions.on_replicas, false)
)::text
FROM unnest($1::text[], $2::text[]) wanted (schema_name, table_name)
JOIN pg_namespace n ON n.nspname = wanted.schema_name::name
JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = wanted.table_name::name AND c.relkind IN ('r', 'p')
CROSS JOIN LATERAL (SELECT c.oid || ARRAY(SELECT relid::oid FROM pg_partition_tree(c.oid))) family (oids)
-- Triggers, foreign keys and rules. The recheck behind a deferrable key is none of these.
CROSS JOIN LATERAL (
    SELECT bool_or(enabled = 'O') AS usually, bool_or(enabled IN ('R', 'A')) AS on_replicas
    FROM (SELECT tgenabled FROM pg_trigger
          WHERE tgrelid = ANY (family.oids) AND tgfoid <> 'unique_key_recheck'::regproc
          UNION ALL
          SELECT ev_enabled FROM pg_rewrite WHERE ev_class = ANY (family.oids)) action (enabled)) actions
