-- The source's types as the copy last followed them. A label's OID tells a rename from an addition.
CREATE TABLE IF NOT EXISTS walstep.types (
    stream text,
    source_oid oid,
    definition jsonb NOT NULL,
    PRIMARY KEY (stream, source_oid)
);
