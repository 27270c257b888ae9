-- What belongs to the database itself, and so is in no dump of its schema.
SELECT format('the encoding %s', pg_encoding_to_char(encoding)) FROM pg_database WHERE datname = current_database()
UNION ALL
SELECT format('the collation %s', coalesce(to_jsonb(d) ->> 'datlocale', to_jsonb(d) ->> 'daticulocale', datcollate))
FROM pg_database d WHERE datname = current_database()
UNION ALL
SELECT format('the setting %s', split_part(setting, '=', 1))
FROM pg_db_role_setting, unnest(setconfig) setting
WHERE setrole = 0 AND setdatabase = (SELECT oid FROM pg_database WHERE datname = current_database())
