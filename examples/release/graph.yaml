name: release
params: {version: null}            # required: -p version=1.0
tasks:
  - id: build
    run: |
      sed "s/VERSION/${DAGDISPATCH_PARAM_VERSION//[^0-9A-Za-z.-]/}/" site/index.html \
        > "$DAGDISPATCH_RUN_DIR/index.html"

  - id: rehearse
    title: Migrate the staging database
    run: [python3, migrate.py, out/staging.db]
    mutex: [staging-db]

  - id: approve
    dependsOn: [build, rehearse]
    external: true                 # a person marks it success or failed

  - id: migrate
    dependsOn: [approve]
    run: [python3, migrate.py, out/production.db]
    mutex: [production-db]         # never two releases' migrations at once
    onLost: fail                   # if its worker dies, a person should look first

  - id: publish
    dependsOn: [migrate]
    run: cp "$DAGDISPATCH_RUN_DIR/index.html" out/index.html

  - id: alert
    dependsOn: [publish]
    trigger: one_failed            # also when `publish` is blocked by an earlier failure
    run: |
      mkdir -p out
      echo "release $DAGDISPATCH_PARAM_VERSION failed: run $DAGDISPATCH_RUN_ID" >> out/alerts.log
