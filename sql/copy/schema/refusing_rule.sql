-- The statement that drops the rule behind an error, which named the schema $1 and some of the
-- table $2, column $3, domain $4 and constraint $5. An inherited rule is dropped where it began.
-- The key that finds rows is never dropped.
WITH RECURSIVE tables (oid, level) AS (
    SELECT c.oid, 0 FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE n.nspname = $1::text::name AND c.relname = $2::text::name
  UNION
    SELECT inhparent, level + 1 FROM tables JOIN pg_inherits ON inhrelid = tables.oid),
domains (oid, level) AS (
    SELECT t.oid, 0 FROM pg_type t JOIN pg_namespace n ON n.oid = t.typnamespace
    WHERE n.nspname = $1::text::name AND t.typname = $4::text::name
  UNION
    SELECT typbasetype, level + 1 FROM domains JOIN pg_type USING (oid) WHERE typtype = 'd'),
rules (level, statement) AS (
    SELECT level, format('ALTER TABLE %s ALTER %I DROP NOT NULL', attrelid::regclass, attname)
    FROM tables JOIN pg_attribute ON attrelid = tables.oid AND attname = $3::text::name AND attnotnull
  UNION ALL
    SELECT level, format('ALTER TABLE %s DROP CONSTRAINT %I', conrelid::regclass, conname)
    FROM tables JOIN pg_constraint ON conrelid = tables.oid AND conname = $5::text::name AND contype = 'c'
  UNION ALL
    SELECT 0, CASE WHEN con.oid IS NULL THEN format('DROP INDEX %s CASCADE', i.indexrelid::regclass)
                   ELSE format('ALTER TABLE %s DROP CONSTRAINT %I CASCADE', con.conrelid::regclass, con.conname) END
    FROM pg_index own
    JOIN tables ON own.indrelid = tables.oid AND level = 0
    JOIN pg_class c ON c.oid = own.indexrelid AND c.relname = $5::text::name
    JOIN pg_index i ON i.indexrelid = coalesce(pg_partition_root(c.oid), c.oid) AND NOT (i.indisprimary OR i.indisreplident)
    LEFT JOIN pg_constraint con ON con.conindid = i.indexrelid AND con.contype IN ('u', 'x')
  UNION ALL
    SELECT level, format('ALTER DOMAIN %s DROP CONSTRAINT %I', contypid::regtype, conname)
    FROM domains JOIN pg_constraint ON contypid = domains.oid AND conname = $5::text::name
  UNION ALL
    SELECT level, format('ALTER DOMAIN %s DROP NOT NULL', oid::regtype)
    FROM domains JOIN pg_type USING (oid) WHERE typnotnull AND $5::text IS NULL)
SELECT statement FROM rules ORDER BY level DESC LIMIT 1
