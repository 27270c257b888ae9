-- The tables and materialized views whose statistics a planner needs. A root's ANALYZE covers its partitions.
SELECT c.oid::regclass::text
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE (relkind IN ('r', 'p') AND NOT relispartition OR relkind = 'm' AND relispopulated)
  AND nspname !~ '^pg_' AND nspname NOT IN ('information_schema', 'walstep')
ORDER BY 1
