-- Each default that makes sessions of this database read-only, with the statement that ends it.
-- `role` is null unless it is one role's default.
SELECT nullif(setrole, 0)::regrole::text AS role,
       concat('ALTER ', concat_ws(' IN ', 'ROLE ' || nullif(setrole, 0)::regrole, 'DATABASE ' || quote_ident(datname)),
              ' SET default_transaction_read_only = off;') AS fix
FROM pg_db_role_setting LEFT JOIN pg_database d ON d.oid = setdatabase, pg_options_to_table(setconfig)
WHERE (datname = current_database() OR setdatabase = 0 AND setrole <> 0)
  AND CASE WHEN option_name = 'default_transaction_read_only' THEN option_value::bool END
UNION
SELECT NULL, format('ALTER DATABASE %I SET default_transaction_read_only = off;', current_database())
FROM pg_settings
WHERE name = 'default_transaction_read_only' AND setting::bool AND source NOT IN ('user', 'database user', 'client')
