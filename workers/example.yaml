# A run across both pools: results travel through Redis, and the page through the shared folder.
name: two-pools
params: {who: world}
tasks:
  - id: greet
    call: tasks:hello
    args: ["${{ params.who }}"]
  - id: count
    call: tasks:count_lines
    args: {path: tasks.py}
  - id: render
    queue: reports
    call: pages:render
    args: {title: Two pools}
    dependsOn: [greet, count]
  - id: show
    run: [cat, "${{ results.render }}"]
    dependsOn: render
