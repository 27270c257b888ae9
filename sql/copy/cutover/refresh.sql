-- A view's query must give what it would give the application, so this undoes pin_settings.sql.
SELECT pg_catalog.count(pg_catalog.set_config(name, NULL, true)) FROM pg_catalog.unnest(ARRAY[
    'search_path', 'standard_conforming_strings', 'DateStyle', 'TimeZone', 'IntervalStyle', 'extra_float_digits',
    'bytea_output', 'lc_monetary', 'array_nulls', 'xmloption', 'row_security']) name;
REFRESH MATERIALIZED VIEW {view}
