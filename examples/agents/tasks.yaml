tasks:
  - {id: users, title: Add the users table, touches: [db/users.sql]}
  - {id: readme, title: Describe the project, touches: [README.md]}
  - {id: login, title: Add a login page, dependsOn: users, touches: [web/login.html]}
  - {id: licence, title: Choose a licence, completed: true}
