# Run it with: dagdispatch submit examples/hello.yaml
name: hello
tasks:
  - id: schema
    run: echo "creating the tables"
    mutex: [database]        # never at the same time as another holder, in any run
  - id: assets
    run: echo "bundling the assets"
  - id: seed
    run: echo "loading the sample rows"
    dependsOn: [schema]
    mutex: [database]
  - id: greet
    run: echo "hello from run $DAGDISPATCH_RUN_ID"
    dependsOn: [seed, assets]
