-- What a database is made with, and no statement can change later.
WITH this AS (SELECT * FROM pg_database WHERE datname = current_database())
SELECT format('the encoding %s', pg_encoding_to_char(encoding)) FROM this
UNION ALL
SELECT format('the collation %s', coalesce(to_jsonb(this) ->> 'datlocale', to_jsonb(this) ->> 'daticulocale', datcollate))
FROM this
