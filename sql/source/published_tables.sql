-- Each table of publication $1, as the JSON of a `Definition`; unless $2 is null, only those OIDs.
-- The view has column lists and row filters only from 15 on, hence the detour through to_jsonb.
WITH ties AS MATERIALIZED (
    -- The catalog rows that tie the publication to a table or a schema, by its class and oid.
    -- Gathered once, since a search for each table would take quadratic time.
    SELECT jsonb_object_agg(member.refclassid || ' ' || member.refobjid, member.objid::text) AS rows
    FROM pg_publication p
    JOIN pg_depend tie ON (tie.refclassid, tie.refobjid) = ('pg_publication'::regclass, p.oid)
    JOIN pg_depend member ON (member.classid, member.objid) = (tie.classid, tie.objid)
    WHERE p.pubname = $1)
SELECT jsonb_build_object(
    'oid', c.oid::int8,
    'schema', n.nspname,
    'table', c.relname,
    'columns', ARRAY(
        SELECT jsonb_build_object(
            'number', a.attnum, 'name', a.attname, 'version', a.xmin::text,
            'type_oid', a.atttypid::int8, 'type_modifier', a.atttypmod,
            'type_name', format_type(a.atttypid, a.atttypmod), 'not_null', a.attnotnull,
            'collation', (SELECT a.attcollation::regcollation::text FROM pg_type
                          WHERE oid = a.atttypid AND typcollation <> a.attcollation),
            'has_missing', coalesce(missing.by_name ? a.attname, false),
            'missing', missing.by_name -> a.attname)
            -- Types below this OID come with Postgres.
            || CASE WHEN a.atttypid >= 16384 OR a.atttypid::regtype::text ~ '^(reg|aclitem)' THEN (
                WITH RECURSIVE types (oid) AS (
                    SELECT a.atttypid
                  UNION
                    SELECT part FROM types JOIN pg_type kind USING (oid) CROSS JOIN LATERAL (
                        SELECT greatest(typelem, typbasetype) UNION ALL
                        SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid UNION ALL
                        SELECT rngsubtype FROM pg_range WHERE kind.oid IN (rngtypid, rngmultitypid)) parts (part)
                    WHERE part > 0)
                SELECT jsonb_build_object(
                    'composites', (
                        SELECT string_agg(concat(attrelid, '.', attnum), ' ' ORDER BY attrelid, attnum)
                        FROM types JOIN pg_type USING (oid) JOIN pg_attribute ON attrelid = typrelid
                        WHERE oid >= 16384 AND attnum > 0 AND NOT attisdropped),
                    'naming_types', ARRAY(
                        SELECT oid::regtype::text FROM types
                        WHERE oid < 16384 AND oid::regtype::text ~ '^(reg[a-z]+|aclitem)$' ORDER BY types.oid)))
               ELSE '{}' END
        FROM pg_attribute a
        WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
          AND coalesce(listed -> 'attnames' ? a.attname, true)
          -- Generated columns are streamed only on request, which 18 shows in attnames.
          AND (a.attgenerated = '' OR current_setting('server_version_num')::int >= 180000)
        ORDER BY a.attnum),
    'last_number', c.relnatts,
    'generated', ARRAY(SELECT attnum FROM pg_attribute
                       WHERE attrelid = c.oid AND attgenerated <> '' AND NOT attisdropped ORDER BY 1),
    'stored', ARRAY(SELECT attname FROM pg_attribute
                    WHERE attrelid = c.oid AND attgenerated = 's' AND NOT attisdropped ORDER BY attnum),
    'primary_key', coalesce(keys.primary_key, '[]'),
    'primary_key_deferrable', coalesce(keys.deferrable, false),
    'identity', coalesce(keys.identity, '[]'),
    'identity_full', c.relreplident = 'f',
    'row_filter', listed -> 'rowfilter',
    'partitions', CASE WHEN c.relkind = 'p' THEN (
        SELECT md5(string_agg(concat_ws(':', part.oid, part.relfilenode, attached.xmin), ' ' ORDER BY part.oid))
        FROM pg_partition_tree(c.oid) tree
        JOIN pg_class part ON part.oid = tree.relid
        LEFT JOIN pg_inherits attached ON attached.inhrelid = part.oid AND tree.level > 0) END,
    'parts', ARRAY(
        SELECT jsonb_build_object(
            'oid', part.oid::int8, 'file', part.relfilenode::int8, 'attachment', attached.xmin::text,
            'name', (SELECT jsonb_build_object('schema', nspname, 'table', part.relname)
                     FROM pg_namespace WHERE oid = part.relnamespace),
            'is_foreign', part.relkind = 'f',
            -- Attaching a table updates each of its own columns, and none of the system's.
            'never_attached', origin.never_attached,
            'blank', NOT origin.never_attached AND pg_relation_size(part.oid) = 0)
        FROM pg_class part
        JOIN pg_inherits attached ON attached.inhrelid = part.oid
        CROSS JOIN LATERAL (SELECT EXISTS (
            SELECT FROM pg_attribute own JOIN pg_attribute system USING (attrelid)
            WHERE attrelid = part.oid AND own.attnum > 0 AND system.attnum = -1
              AND own.xmin = system.xmin AND own.cmin = system.cmin) OFFSET 0) origin (never_attached)
        WHERE part.oid = ANY (below.oids) ORDER BY part.oid),
    'partition_identity', (
        SELECT CASE WHEN count(DISTINCT names) = 1 THEN to_jsonb(min(names)) ELSE '[]' END
        FROM pg_class leaf
        CROSS JOIN LATERAL (SELECT ARRAY(
            SELECT a.attname::text
            FROM pg_index i
            JOIN pg_attribute a ON a.attrelid = i.indrelid
             AND a.attnum = ANY ((i.indkey::int2[])[:i.indnkeyatts - 1])
            WHERE i.indrelid = leaf.oid AND CASE leaf.relreplident
                WHEN 'd' THEN i.indisprimary AND i.indimmediate WHEN 'i' THEN i.indisreplident END
            ORDER BY 1)) identity (names)
        WHERE leaf.oid = ANY (below.oids) AND leaf.relkind = 'r' AND leaf.relreplident <> 'f'),
    -- The catalog rows that tie a partition to its ancestors, and those that tie the publication to
    -- this table, an ancestor, or their schemas.
    'membership', concat_ws(' ', p.oid, p.xmin, (
        SELECT string_agg(attached.xmin::text, ' ' ORDER BY attached.inhrelid)
        FROM pg_partition_ancestors(c.oid) JOIN pg_inherits attached ON attached.inhrelid = relid), (
        SELECT string_agg(DISTINCT (SELECT rows FROM ties) ->> (class::oid || ' ' || target.oid), ' ')
        FROM (SELECT c.oid UNION SELECT relid FROM pg_partition_ancestors(c.oid)) family (oid)
        JOIN pg_class relative ON relative.oid = family.oid
        CROSS JOIN LATERAL (VALUES ('pg_class'::regclass, relative.oid),
                                   ('pg_namespace'::regclass, relative.relnamespace)) target (class, oid))),
    'access', (
        SELECT left(md5(string_agg(concat_ws(' ', relowner, relacl, relrowsecurity, relforcerowsecurity,
            ARRAY(SELECT concat(attnum, attacl) FROM pg_attribute
                  WHERE attrelid = member.oid AND attacl IS NOT NULL ORDER BY attnum),
            ARRAY(SELECT concat(oid, ' ', xmin) FROM pg_policy WHERE polrelid = member.oid ORDER BY oid)),
            ' ' ORDER BY member.oid)), 16)
        FROM pg_class member WHERE member.oid = ANY (c.oid || below.oids)),
    'file', c.relfilenode::int8,
    'toast', CASE WHEN is_listed THEN 0 ELSE c.reltoastrelid::int8 END,
    'unlisted', CASE WHEN is_listed THEN NULL WHEN p.puballtables THEN '' ELSE (
        SELECT xmin::text FROM pg_depend
        WHERE (classid, objid, refclassid) = (c.tableoid, c.oid, n.tableoid) LIMIT 1) END
)::text
FROM pg_publication p
JOIN pg_publication_tables t USING (pubname)
JOIN pg_namespace n ON n.nspname = t.schemaname
JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = t.tablename
CROSS JOIN LATERAL (
    SELECT EXISTS (SELECT FROM pg_publication_rel WHERE (prrelid, prpubid) = (c.oid, p.oid))) named (is_listed)
-- OFFSET keeps this from being computed again for each column.
CROSS JOIN LATERAL (SELECT to_jsonb(t) OFFSET 0) once (listed)
CROSS JOIN LATERAL (
    SELECT ARRAY(SELECT relid::oid FROM pg_partition_tree(c.oid) WHERE c.relkind = 'p' AND level > 0)
    OFFSET 0) below (oids)
-- What rows show in a column that was added after them. Only the tables that hold rows have the value.
-- A value that is long, or that might not convert to UTF-8, is left out.
CROSS JOIN LATERAL (
    SELECT jsonb_object_agg(a.attname, CASE
        WHEN octet_length(value) > 8192 THEN NULL
        WHEN current_setting('server_encoding') = 'UTF8' OR value !~ '[^\x01-\x7f]' THEN value END)
    FROM pg_attribute a, array_to_string(a.attmissingval, '') value
    WHERE a.attrelid = ANY (c.oid || below.oids) AND a.atthasmissing) missing (by_name)
CROSS JOIN LATERAL (
    SELECT jsonb_agg(a.attname ORDER BY k.place) FILTER (WHERE i.indisprimary) AS primary_key,
           bool_or(i.indisprimary AND NOT i.indimmediate) AS deferrable,
           jsonb_agg(a.attname ORDER BY k.place) FILTER (WHERE CASE c.relreplident
               WHEN 'd' THEN i.indisprimary AND i.indimmediate WHEN 'i' THEN i.indisreplident END) AS identity
    FROM pg_index i
    CROSS JOIN unnest(i.indkey::int2[]) WITH ORDINALITY k (attnum, place)
    JOIN pg_attribute a ON a.attrelid = i.indrelid AND a.attnum = k.attnum
    WHERE i.indrelid = c.oid AND k.place <= i.indnkeyatts) keys
-- As a filter and not a join, or the planner might list the publication again for each OID.
WHERE p.pubname = $1 AND coalesce(c.oid = ANY ($2::oid[]), true)
ORDER BY n.nspname, c.relname
