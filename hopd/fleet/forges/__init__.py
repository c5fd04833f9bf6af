"""The forges that users have stored a token for, and the clients that the rest of the fleet calls them with."""
