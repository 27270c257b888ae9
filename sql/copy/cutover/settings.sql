-- The settings that change what the application's statements mean, with the values that a new
-- session gets from the database or the server. `effect` is what is compared, since a locale or a
-- time zone can have several names. walstep's own role or URL may hide a value.
SELECT name, setting AS value, CASE name
           WHEN 'TimeZone' THEN regexp_replace(lower(setting), '^(etc/)?(utc|gmt)$', 'utc')
           WHEN 'search_path' THEN replace(setting, ' ', '')
           WHEN 'lc_monetary' THEN 1234.5::money::text
           WHEN 'lc_numeric' THEN to_char(1234.5, '9G999D9')
           WHEN 'lc_time' THEN to_char('2001-01-01'::date, 'TMDay TMMonth')
           ELSE setting END AS effect,
       source IN ('user', 'database user', 'client') AS is_hidden
FROM pg_settings
WHERE name = ANY ($1::text[])
