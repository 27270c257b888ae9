-- Gives this transaction the database's own values of the settings $1, whatever the role sets.
SELECT set_config(option_name, option_value, true)
FROM pg_db_role_setting JOIN pg_database d ON d.oid = setdatabase, pg_options_to_table(setconfig)
WHERE datname = current_database() AND setrole = 0 AND option_name = ANY ($1::text[])
