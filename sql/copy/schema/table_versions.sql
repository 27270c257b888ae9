-- For each of some tables, on either server: a number that changes when anything that the copy reads
-- about the table does. A catalog row gets a new xmin with every change. This waits for no lock.
WITH RECURSIVE family (root, oid) AS (
    SELECT oid, oid FROM ({tables}) chosen
  UNION ALL
    SELECT root, inhrelid FROM family JOIN pg_inherits ON inhparent = family.oid
    JOIN pg_class child ON child.oid = inhrelid AND child.relispartition),
-- The relations whose row type, or an array of it, is in a column or in another type. Tables are among them.
used_composites AS (
    SELECT composite.typrelid
    FROM pg_depend JOIN pg_type used ON used.oid = refobjid
    JOIN pg_type composite ON composite.oid = coalesce(nullif(used.typelem, 0), used.oid)
    WHERE refclassid = 'pg_type'::regclass AND deptype = 'n'
      AND classid IN ('pg_class'::regclass, 'pg_type'::regclass))
SELECT root AS oid,
       min(n.nspname::text) FILTER (WHERE c.oid = root) AS schema,
       min(c.relname::text) FILTER (WHERE c.oid = root) AS table,
       bit_xor(hashtextextended(ROW(
           c.oid, c.xmin, n.nspname, c.relhassubclass, length(c.relpages::text),
           -- A type or a collation can be renamed, and a composite type altered, with no change to the columns that use it.
           ARRAY(SELECT concat(xmin, CASE WHEN atttypid >= 16384 THEN concat(atttypid::regtype, (
                                   SELECT sum(xmin::text::int8) FROM pg_attribute
                                   WHERE attrelid IN (TABLE used_composites))) END,
                               CASE WHEN attcollation >= 16384 THEN attcollation::regcollation END)
                 FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 ORDER BY attnum),
           (SELECT sum(xmin::text::int8) FROM pg_index WHERE indrelid = c.oid),
           (SELECT sum(xmin::text::int8) FROM pg_constraint WHERE conrelid = c.oid),
           CASE WHEN c.relhastriggers THEN (SELECT sum(xmin::text::int8) FROM pg_trigger WHERE tgrelid = c.oid) END,
           CASE WHEN c.relhasrules THEN (SELECT sum(xmin::text::int8) FROM pg_rewrite WHERE ev_class = c.oid) END,
           (SELECT sum(xmin::text::int8) FROM pg_policy WHERE polrelid = c.oid),
           CASE WHEN c.relkind = 'r' THEN (SELECT sum(xmin::text::int8) FROM pg_inherits WHERE inhrelid = c.oid) END,
           CASE WHEN c.relispartition THEN ARRAY(
               SELECT concat(up.relnamespace, ' ', tie.xmin)
               FROM pg_partition_ancestors(c.oid) JOIN pg_class up ON up.oid = relid
               LEFT JOIN pg_inherits tie ON tie.inhrelid = relid ORDER BY up.oid) END)::text, 0)) AS version
FROM family JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = c.relnamespace
GROUP BY root
