-- What pg_dump leaves out of a schema, or prints wrongly if it may not see it, each as the JSON of a
-- `Described`. The statements are for the database $1.
WITH this AS (SELECT * FROM pg_database WHERE datname = current_database()),
settings AS (
    SELECT name, CASE setrole WHEN 0 THEN '' ELSE ' for the role ' || setrole::regrole END AS whose,
           CASE setrole WHEN 0 THEN 'ALTER' ELSE format('ALTER ROLE %s IN', setrole::regrole) END
               || format(' DATABASE %I', $1::text) AS lead,
           (SELECT string_agg(quote_ident(part), '.') FROM unnest(string_to_array(name, '.')) part) AS quoted_name,
           -- A list must be given item by item.
           CASE WHEN name ~ '^search_path$|_preload_libraries$' THEN (
                    SELECT coalesce(string_agg(quote_literal(coalesce(replace(item[1], '""', '"'), item[2])), ', '), '''''')
                    FROM regexp_matches(value, '"((?:[^"]|"")*)"|([^,\s]+)', 'g') item)
                ELSE quote_literal(value) END AS value
    FROM this JOIN pg_db_role_setting ON setdatabase = this.oid, pg_options_to_table(setconfig) its (name, value)
    -- A read-only default fences the source, and tablespaces are left out.
    WHERE name NOT IN ('default_transaction_read_only', 'default_tablespace', 'temp_tablespaces')),
grants AS (
    SELECT privilege_type AS privilege, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END AS grantee,
           bool_or(is_grantable) AS is_grantable
    FROM this, aclexplode(coalesce(datacl, acldefault('d', datdba))) WHERE grantee <> datdba GROUP BY 1, 2),
mappings AS (
    SELECT format('USER MAPPING FOR %s SERVER %I', CASE umuser WHEN 0 THEN 'PUBLIC' ELSE quote_ident(usename) END, m.srvname) AS title,
           (SELECT ' OPTIONS (' || string_agg(format('%I %L', option_name, option_value), ', ' ORDER BY option_name) || ')'
            FROM pg_options_to_table(umoptions)) AS options,
           -- The view's own rule for showing the options.
           (SELECT rolsuper FROM pg_roles WHERE rolname = current_user)
               OR CASE WHEN umuser = 0 THEN pg_has_role(srvowner, 'USAGE')
                       ELSE usename = current_user AND (pg_has_role(srvowner, 'USAGE') OR has_server_privilege(srvid, 'USAGE')) END
               AS is_visible
    FROM pg_user_mappings m JOIN pg_foreign_server s ON s.oid = srvid),
objects (kind, identity, text, making, undoing, advice, is_hidden) AS (
    -- A wrong library or role would lock walstep out, so those are for a person to set.
    SELECT 'SETTING', name || whose, value,
           CASE WHEN name !~ '^role$|_preload_libraries$' THEN format('%s SET %s TO %s;', lead, quoted_name, value) END,
           format('%s RESET %s;', lead, quoted_name),
           format('Give it the source''s value: %s SET %s TO …;', lead, name), false
    FROM settings
  UNION ALL
    SELECT 'DATABASE GRANT', format('%s to %s', privilege, grantee), is_grantable::text,
           format('GRANT %s ON DATABASE %I TO %s%s;', privilege, $1::text, grantee, CASE WHEN is_grantable THEN ' WITH GRANT OPTION' END),
           format('REVOKE %s ON DATABASE %I FROM %s CASCADE;', privilege, $1::text, grantee),
           format('As the database''s owner: GRANT %s ON DATABASE %I TO %s;', privilege, $1::text, grantee), false
    FROM grants WHERE (grantee, privilege) NOT IN (('PUBLIC', 'CONNECT'), ('PUBLIC', 'TEMPORARY'))
  UNION ALL
    SELECT 'DATABASE REVOKE', format('%s from PUBLIC', privilege), '', statement,
           format('GRANT %s ON DATABASE %I TO PUBLIC;', privilege, $1::text), 'As the database''s owner: ' || statement, false
    FROM unnest('{CONNECT,TEMPORARY}'::text[]) privilege, format('REVOKE %s ON DATABASE %I FROM PUBLIC;', privilege, $1::text) statement
    WHERE (privilege, 'PUBLIC') NOT IN (SELECT privilege, grantee FROM grants)
  UNION ALL
    SELECT 'USER MAPPING', substr(title, 14), coalesce(options, ''),
           CASE WHEN is_visible THEN format('CREATE %s%s;', title, options) END, format('DROP %s;', title),
           CASE WHEN NOT is_visible THEN 'Only a superuser can read its options, so run walstep as one on both servers' END, NOT is_visible
    FROM mappings
  UNION ALL
    SELECT 'EXTENSION VERSION', quote_ident(extname), extversion, format('ALTER EXTENSION %I UPDATE TO %L;', extname, extversion),
           NULL, NULL, false
    FROM pg_extension WHERE oid >= 16384
  UNION ALL
    SELECT 'EXTENSION TABLE', c.oid::regclass::text, '', NULL, NULL,
           format('pg_dump leaves it out. Create it in the target as the extension %I did at the source', e.extname), false
    FROM pg_extension e
    JOIN pg_depend d ON (d.refclassid, d.refobjid, d.deptype) = (e.tableoid, e.oid, 'e')
    JOIN pg_class c ON (c.tableoid, c.oid) = (d.classid, d.objid) AND c.relkind IN ('r', 'p'))
SELECT jsonb_strip_nulls(jsonb_build_object('kind', kind, 'identity', identity, 'text', text, 'create', making,
                                            'drop', undoing, 'advice', advice, 'is_hidden', is_hidden))::text
FROM objects
ORDER BY kind, identity
