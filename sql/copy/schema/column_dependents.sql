-- The statements that drop what keeps the columns $2 of table $1 from changing their type. A table
-- that loses one policy loses all, since the others alone might show more rows.
WITH dependents (class, oid) AS (
    SELECT d.classid, d.objid
    FROM pg_attribute a
    JOIN pg_depend d ON (d.refclassid, d.refobjid, d.refobjsubid) = ('pg_class'::regclass, a.attrelid, a.attnum)
    WHERE a.attrelid IN (SELECT to_regclass($1) UNION SELECT relid FROM pg_partition_tree(to_regclass($1)))
      AND a.attname = ANY ($2::text[]::name[])),
doomed (class, oid) AS (
    TABLE dependents
  UNION
    SELECT sibling.tableoid, sibling.oid
    FROM dependents JOIN pg_policy policy ON (policy.tableoid, policy.oid) = (dependents.class, dependents.oid)
    JOIN pg_policy sibling USING (polrelid))
SELECT DISTINCT CASE
    WHEN rule.rulename = '_RETURN' THEN format('DROP %s IF EXISTS %s CASCADE;', view.type, view.identity)
    ELSE format('DROP %s IF EXISTS %s CASCADE;', it.type, it.identity) END
FROM doomed
CROSS JOIN pg_identify_object(doomed.class, doomed.oid, 0) it
LEFT JOIN pg_rewrite rule ON (rule.tableoid, rule.oid) = (doomed.class, doomed.oid)
CROSS JOIN pg_identify_object('pg_class'::regclass, rule.ev_class, 0) view
WHERE it.type IN ('rule', 'trigger', 'policy', 'function', 'procedure')
