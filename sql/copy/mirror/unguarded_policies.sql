-- The statements that drop the permissive policies of each table that has lost a restrictive one.
-- $1 has the restrictive policies that there were, and $2 their tables.
SELECT format('DROP POLICY %I ON %s;', polname, polrelid::regclass)
FROM pg_policy
WHERE polpermissive AND polrelid IN (
    SELECT owner FROM unnest($1::oid[], $2::oid[]) was (policy, owner) WHERE policy NOT IN (SELECT oid FROM pg_policy))
