name: sales
params: {folder: sales}
tasks:
  - id: find
    call: steps:find
    args: {folder: "${{ params.folder }}"}

  - id: total
    dependsOn: [find]
    forEach: find                  # one task for each file that `find` returned
    call: steps:total
    args: {path: "${{ item }}"}

  - id: join
    dependsOn: [total]
    call: steps:join
    args: {totals: "${{ results.total }}", path: out/revenue.csv}
