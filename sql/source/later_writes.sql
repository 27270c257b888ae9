-- Whether slot $1 holds a transaction that changed a table of publication $2 and ended after $3, among
-- about its first $4 messages. Peeking moves nothing. A message's first byte is its kind, and a commit's
-- row has the end's LSN.
SELECT coalesce(bool_or(is_later), false) AS found, coalesce(sum(messages), 0) < $4 AS has_seen_all
FROM (SELECT max(lsn) > $3::text::pg_lsn AND bool_or(chr(get_byte(data, 0)) IN ('I', 'U', 'D', 'T')), count(*)
      FROM pg_logical_slot_peek_binary_changes($1::text::name, NULL, $4,
                                               'proto_version', '1', 'publication_names', quote_ident($2))
      GROUP BY xid::text) each_transaction (is_later, messages)
