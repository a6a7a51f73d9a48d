fn main() -> std::process::ExitCode {
    gpueff::cli::main()
}
