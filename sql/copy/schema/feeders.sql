-- Asked of a source that is itself a copy: the streams that bring it each table, nearest first.
-- A table with an empty membership is published no longer.
SELECT schema_name, table_name,
       stream || ARRAY(SELECT jsonb_array_elements_text(definition -> 'fed_by')) AS streams
FROM walstep.tables
WHERE definition ->> 'membership' IS DISTINCT FROM ''
