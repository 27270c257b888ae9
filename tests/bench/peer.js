// Writes a slot's first COUNT inserts to stdout as JSON lines, with pg-logical-replication.
const { LogicalReplicationService, PgoutputPlugin } = require("pg-logical-replication");

const [connectionString, slot, count] = process.argv.slice(2);
// Its fastest way: by default it acknowledges each message by itself.
const acknowledge = { auto: false, timeoutSeconds: 10 };
const service = new LogicalReplicationService({ connectionString }, { acknowledge });
let rows = 0;
let lines = "";

service.on("data", (_, message) => {
  if (message.tag === "insert") {
    rows += 1;
    lines += JSON.stringify({ table: message.relation.name, after: message.new }) + "\n";
  } else if (message.tag === "commit") {
    require("fs").writeSync(1, lines);
    lines = "";
    if (rows === Number(count)) process.exit(0);
  }
});
service.subscribe(new PgoutputPlugin({ protoVersion: 1, publicationNames: ["bench"] }), slot);
