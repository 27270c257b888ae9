//! Past one machine: Redis Streams, Debezium's format, and the recipes that reach other brokers.

mod debezium;
mod debezium_keys;
mod debezium_positions;
mod debezium_values;
mod recipes;
mod redis;
mod redis_access;
