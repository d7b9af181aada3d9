address: 127.0.0.1:36757
data: {}
