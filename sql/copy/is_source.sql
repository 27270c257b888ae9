-- How this database stands to the one that has the given cluster, name and slot. A clone has the
-- same system id, but no slot.
SELECT CASE WHEN NOT EXISTS (SELECT FROM pg_replication_slots
                             WHERE slot_name::text = {slot} AND database::text = {database}
                               AND (database = current_database()
                                    OR has_function_privilege('pg_control_system()', 'EXECUTE')))
            THEN 'unrelated'
            WHEN (SELECT system_identifier <> {system_id} FROM pg_control_system()) THEN 'unrelated'
            WHEN current_database()::text = {database} THEN 'same'
            ELSE 'same cluster' END
