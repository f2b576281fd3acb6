# A run across both pools, which share no disk. It is shipped, so the page follows the edge.
name: two-pools
ship: [tasks.py]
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
