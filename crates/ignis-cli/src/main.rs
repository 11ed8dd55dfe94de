//! The `ignis` command.

fn main() {
    std::process::exit(ignis_cli::main(std::env::args_os()));
}
