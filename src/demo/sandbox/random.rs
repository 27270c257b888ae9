//! Random numbers, for the ports and passwords of throwaway servers.

pub fn random() -> std::io::Result<u128> {
    let mut bytes = [0; 16];
    let filled = crate::net::provider::PROVIDER.secure_random.fill(&mut bytes);
    filled.map(|()| u128::from_ne_bytes(bytes)).map_err(|_| std::io::Error::other("no randomness"))
}
