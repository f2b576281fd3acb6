name: build
defaults:
  env: {PYTHONDONTWRITEBYTECODE: "1"}
tasks:
  - id: test
    run: python3 -m unittest discover -s tests -p 'check_*.py'
    env: {PYTHONPATH: src}
    cache: {inputs: ["src/**/*.py", "tests/*.py"]}

  - id: package
    matrix: {format: [zip, tar.gz, tar.xz]}
    call: steps:package
    args: {suffix: "${{ matrix.format }}"}
    cache:
      inputs: ["src/**/*.py"]
      outputs: ["dist/greeter.${{ matrix.format }}"]

  - id: checksums
    dependsOn: [test, package]     # all three packages
    call: steps:checksums
    args: {paths: "${{ results.package }}"}
