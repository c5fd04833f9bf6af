"""The rules. Every door calls this code, and every check of who may do what is made here."""
