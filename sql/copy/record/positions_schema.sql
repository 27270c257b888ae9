-- Format 2 adds this. A loaded table with a row here stands at that position, not at its stream's:
-- ahead of it or behind it, from the commit of its load until the two have met.
CREATE TABLE walstep.positions (
    schema_name text,
    table_name text,
    lsn pg_lsn NOT NULL,
    PRIMARY KEY (schema_name, table_name)
);
