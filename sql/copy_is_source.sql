-- Whether this is the source: cluster $1, database $2. A clone has the same system id, but not slot $3.
SELECT CASE WHEN EXISTS (SELECT FROM pg_replication_slots
                         WHERE slot_name = $3 AND database = $2 AND database = current_database())
            THEN (SELECT system_identifier = $1 FROM pg_control_system())
            ELSE false END
