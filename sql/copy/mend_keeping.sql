-- Moves a mended table's new rows out of their scratch table. A row that alone has the key of a
-- predecessor takes that row's values in the columns that are kept. Any other gets their defaults.
DELETE FROM {old} former WHERE {old_key} IN (SELECT {new_key} FROM {new} fresh GROUP BY 1 HAVING count(*) > 1);

INSERT INTO {all_columns} OVERRIDING SYSTEM VALUE
SELECT {values}
FROM {new} fresh JOIN (SELECT DISTINCT ON ({old_key}) * FROM {old} former) former ON {old_key} = {new_key};

INSERT INTO {source_columns} OVERRIDING SYSTEM VALUE
SELECT * FROM {new} fresh WHERE NOT EXISTS (SELECT FROM {old} former WHERE {old_key} = {new_key});

DROP TABLE {old}, {new};
