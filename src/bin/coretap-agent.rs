fn main() -> std::process::ExitCode {
    coretap::programs::agent()
}
