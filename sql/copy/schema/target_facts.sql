-- What a plan needs to know of the target besides its tables. $1 has the names of types. This role is to
-- create tables in the schemas $2, with the names $3.
SELECT ARRAY(SELECT nspname::text FROM pg_namespace WHERE nspname !~ '^pg_') AS schemas,
       ARRAY(SELECT name FROM unnest($1::text[]) name WHERE to_regtype(name) IS NULL) AS missing_types,
       ARRAY(SELECT DISTINCT CASE WHEN n.oid IS NULL
                 THEN format('GRANT CREATE ON DATABASE %I TO %I;', current_database(), current_user)
                 ELSE format('GRANT USAGE, CREATE ON SCHEMA %I TO %I;', n.nspname, current_user) END
             FROM (SELECT DISTINCT unnest($2::text[])) schemas (wanted)
             LEFT JOIN pg_namespace n ON n.nspname = wanted::name
             WHERE NOT coalesce(has_schema_privilege(n.oid, 'USAGE') AND has_schema_privilege(n.oid, 'CREATE'),
                                has_database_privilege(current_database(), 'CREATE'))
             ORDER BY 1) AS missing_grants,
       (SELECT format('%s is a %s there', it.identity, it.type)
        FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace, pg_identify_object(c.tableoid, c.oid, 0) it
        WHERE (n.nspname::text, c.relname::text) IN (SELECT * FROM unnest($2::text[], $3::text[]))
          AND c.relkind NOT IN ('r', 'p') LIMIT 1) AS not_a_table
