-- A copy's own record, as format 1 made it. It changes in the same transactions as the rows.
CREATE TABLE walstep.streams (
    stream text PRIMARY KEY,    -- the source's system id, the slot and the source's database
    format int NOT NULL,
    timeline bigint NOT NULL,
    lsn pg_lsn NOT NULL         -- every transaction that ends at or before this is applied
);

CREATE TABLE walstep.tables (
    schema_name text,
    table_name text,
    stream text NOT NULL,
    -- new: to be loaded if it is empty; owed: to be loaded whatever it holds; loaded: following
    state text NOT NULL CHECK (state IN ('new', 'owed', 'loaded')),
    created boolean NOT NULL,   -- by walstep, which then also looks after its keys
    copy_oid oid,               -- of the table that was loaded, to notice when it is replaced
    definition jsonb,           -- the source's table, as the copy's was last made to match it
    PRIMARY KEY (schema_name, table_name)
);
