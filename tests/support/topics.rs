//! A real ntfy server for long runs, fed with the requests that a receiver got.
//!
//! For each message with a `sequence_id`, ntfy searches all that its topic holds, and so slows as
//! the topic grows. So this moves on to a new topic now and then.

use std::sync::Mutex;

use super::{Ntfy, PATIENCE, Request};

const MESSAGES_IN_A_TOPIC: usize = 200;

pub struct Topics {
    ntfy: Ntfy,
    agent: ureq::Agent,
    published: Mutex<usize>,
}

impl Topics {
    pub fn start() -> Self {
        let ntfy = Ntfy::start_with(&[("cache-file", "''")]).expect("ntfy starts");
        let config = ureq::Agent::config_builder().proxy(None).timeout_global(Some(PATIENCE));
        Self { ntfy, agent: config.build().new_agent(), published: Mutex::new(0) }
    }

    /// Passes a request on, changed in nothing but its topic. ntfy must accept it.
    pub fn publish(&self, request: &Request) {
        let (mut json, mut published) = (request.json(), self.published.lock().unwrap());
        json["topic"] = (*published / MESSAGES_IN_A_TOPIC).to_string().into();
        let mut reply = self.agent.post(self.ntfy.url("")).send(json.to_string()).unwrap();
        reply.body_mut().read_to_vec().unwrap();
        *published += 1;
    }

    /// The texts that ntfy holds, oldest first.
    pub fn messages(&self) -> Vec<String> {
        let topics = 0..=*self.published.lock().unwrap() / MESSAGES_IN_A_TOPIC;
        let notes = topics.flat_map(|topic| self.ntfy.read(&topic.to_string()).unwrap());
        notes.map(|note| note["message"].as_str().unwrap().into()).collect()
    }
}
