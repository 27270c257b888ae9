fn main() -> std::process::ExitCode {
    walstep::cli::main()
}
