-- Whether stream $1 has loaded a table with a schema in $2 and a name in $3, from another table than
-- the one whose OID at the source is in $4. A null there stands for a table that was not loaded.
SELECT EXISTS (
    SELECT FROM walstep.tables
    JOIN unnest($2::text[], $3::text[], $4::oid[]) known (schema_name, table_name, source_oid)
        USING (schema_name, table_name)
    WHERE stream = $1 AND state = 'loaded'
      AND (definition ->> 'oid')::oid IS DISTINCT FROM source_oid)
