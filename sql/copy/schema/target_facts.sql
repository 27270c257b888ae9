-- What a plan needs to know of the target besides its tables. $1 has the names of types, and $2 the
-- schemas in which this role is to create a table.
SELECT ARRAY(SELECT nspname::text FROM pg_namespace WHERE nspname !~ '^pg_') AS schemas,
       ARRAY(SELECT name FROM unnest($1::text[]) name WHERE to_regtype(name) IS NULL) AS missing_types,
       ARRAY(SELECT DISTINCT CASE WHEN n.oid IS NULL
                 THEN format('GRANT CREATE ON DATABASE %I TO %I;', current_database(), current_user)
                 ELSE format('GRANT USAGE, CREATE ON SCHEMA %I TO %I;', n.nspname, current_user) END
             FROM unnest($2::text[]) wanted
             LEFT JOIN pg_namespace n ON n.nspname = wanted::name
             WHERE NOT coalesce(has_schema_privilege(n.oid, 'USAGE') AND has_schema_privilege(n.oid, 'CREATE'),
                                has_database_privilege(current_database(), 'CREATE'))
             ORDER BY 1) AS missing_grants
