-- One JSON object with the present files of each of some tables, on either server. A table is left out
-- if it was altered since this transaction's snapshot in any way but by a new column or partition.
--
-- An old snapshot does not freeze the catalog: a query uses the present names, columns, labels and
-- files. But the snapshot still sees the catalog's old rows, and their xmax says who has replaced them.
WITH RECURSIVE roots (root) AS (SELECT unnest({tables}::oid[])),
family (root, oid) AS (
    SELECT root, root FROM roots
  UNION ALL
    SELECT root, inhrelid FROM family JOIN pg_inherits ON inhparent = family.oid
    JOIN pg_class child ON child.oid = inhrelid AND child.relispartition),
types (root, oid) AS (
    -- Types below this OID come with Postgres.
    SELECT root, atttypid FROM roots JOIN pg_attribute ON attrelid = root WHERE atttypid >= 16384
  UNION
    SELECT root, part FROM types JOIN pg_type t USING (oid)
    CROSS JOIN LATERAL (
        SELECT greatest(typelem, typbasetype) UNION ALL
        SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid UNION ALL
        SELECT rngsubtype FROM pg_range WHERE t.oid IN (rngtypid, rngmultitypid)) parts (part)
    WHERE part >= 16384),
seen (root, replaced_by) AS (
    SELECT root, a.xmax FROM roots JOIN pg_attribute a ON attrelid = root WHERE attnum > 0
  UNION ALL
    -- A new column replaces the table's row in pg_class. Its row type changes with its name alone.
    SELECT root, unnest(ARRAY[t.xmax, n.xmax, (SELECT i.xmax FROM pg_inherits i WHERE inhrelid = c.oid LIMIT 1)])
    FROM family JOIN pg_class c USING (oid)
    JOIN pg_type t ON t.oid = reltype JOIN pg_namespace n ON n.oid = relnamespace
  UNION ALL
    SELECT root, e.xmax FROM types JOIN pg_enum e ON enumtypid = types.oid
  UNION ALL
    SELECT root, unnest(ARRAY[c.xmax, a.xmax]) FROM types JOIN pg_type t USING (oid)
    JOIN pg_class c ON c.oid = typrelid JOIN pg_attribute a ON attrelid = typrelid),
altered AS (
    SELECT root FROM seen
    CROSS JOIN (SELECT pg_snapshot_xmin(pg_current_snapshot())::text::int8) snapshot (oldest)
    CROSS JOIN LATERAL (SELECT (replaced_by::text::int8 - oldest) & 4294967295) wrapped (distance)
    WHERE CASE WHEN replaced_by::text <> '0' AND distance < 2147483648
               THEN pg_xact_status((oldest + distance)::text::xid8) = 'committed' END),
-- The queries on these tables cannot leave a new partition out.
present (root, oid) AS (
    TABLE family UNION SELECT root, relid::oid FROM unnest({unfenced}::oid[]) root, pg_partition_tree(root))
SELECT jsonb_object_agg(root, files)::text
FROM (SELECT root, coalesce(string_agg(pg_relation_filenode(oid)::text, ' ' ORDER BY oid), '')
      FROM present WHERE root NOT IN (TABLE altered) GROUP BY root) each_table (root, files)
