fn main() -> std::process::ExitCode {
    nodeport::cli::main()
}
