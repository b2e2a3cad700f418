GREETING = "goodbye"
