//! Finds the setting that a mistyped name was meant to be.

use super::setting::{SETTINGS, Setting};

/// The setting with the most similar name, and the edit distance to that name. Case, `_` for `-`,
/// leading dashes and the prefix `WALSTEP_` make no difference.
pub fn nearest(typed: &str) -> (&'static Setting, usize) {
    let plain: String =
        typed.chars().take(100).collect::<String>().to_lowercase().replace('_', "-");
    let plain = plain.trim_start_matches('-');
    let distance = |setting: &Setting| {
        let variable = format!("walstep-{}", setting.name);
        strsim::levenshtein(plain, setting.name).min(strsim::levenshtein(plain, &variable))
    };
    let nearest = SETTINGS.iter().min_by_key(|setting| distance(setting)).unwrap_or(&SETTINGS[0]);
    (nearest, distance(nearest))
}

/// Fails for a misspelt name that is surely meant for walstep. Other programs' variables pass.
pub fn check_variable(name: &str) -> Result<(), String> {
    const FLAGS_ONLY: [&str; 7] =
        ["TABLE", "INSERT_ONLY", "ONCE", "YES", "JSON", "CONFIG", "ROUTE"];
    let (setting, steps) = nearest(name);
    let variable = setting.variable();
    let plain = name.to_uppercase().replace('-', "_");
    if name == variable {
        Ok(())
    } else if plain.strip_prefix("WALSTEP_").is_some_and(|flag| FLAGS_ONLY.contains(&flag)) {
        Err(format!("{name} cannot be set here. Give it as a flag"))
    } else if plain.starts_with("WALSTEP")
        || steps == 0
        || strsim::levenshtein(&plain, &variable) <= 2
    {
        Err(format!("{name} is not a setting. Did you mean {variable}?"))
    } else {
        Ok(())
    }
}
