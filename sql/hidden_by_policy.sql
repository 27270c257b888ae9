-- Whether this role has its grants on table $1, so that only row-level security is in its way.
SELECT row_security_active(oid) AND has_schema_privilege(relnamespace, 'USAGE')
       AND has_any_column_privilege(oid, 'SELECT')
FROM pg_class
WHERE oid = $1
